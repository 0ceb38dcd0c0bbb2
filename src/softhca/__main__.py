from softhca.cli.main import main

main()
