from clforget.cli import main

main()
