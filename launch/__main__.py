from launch.poprun import main

main()
