from yolojax.cli import main

main()
