"""`jaxbatch worker`, and how an engine dials, configures and rejoins its workers."""
