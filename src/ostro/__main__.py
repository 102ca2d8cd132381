from ostro.cli.main import main

main()
