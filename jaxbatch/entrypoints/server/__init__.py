"""`jaxbatch serve`. The command line imports only what works without the extra `server`."""
