from jaxinput.cli.main import main

main()
