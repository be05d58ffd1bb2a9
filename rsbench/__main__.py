from rsbench.cli.main import main

main()
