from untrain.cli.app import main

main()
