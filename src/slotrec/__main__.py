from slotrec.cli import main

main()
