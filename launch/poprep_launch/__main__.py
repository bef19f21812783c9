from poprep_launch.poprun import main

main()
