from jbirl.cli import main

main()
