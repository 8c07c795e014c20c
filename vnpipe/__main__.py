from vnpipe.cli import main

main()
