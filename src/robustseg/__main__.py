from robustseg.cli.app import main

main()
