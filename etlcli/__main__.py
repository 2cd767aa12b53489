from etlcli.cli import main

if __name__ == "__main__":  # A cluster's workers import this module again.
    main()
