from jaxbatch.frontends.cli import main

main()
