from etlcli.cli import main

main()
