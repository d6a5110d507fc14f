from jaxbatch.entrypoints.cli import main

main()
