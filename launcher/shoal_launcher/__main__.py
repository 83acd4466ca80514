from shoal_launcher.cli import main

main()
