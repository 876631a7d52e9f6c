from crossreel.cli import main

main()
