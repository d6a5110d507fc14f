"""OpenAI's requests and responses, for batch files and the server alike. It knows no HTTP."""
