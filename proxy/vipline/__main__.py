from vipline.cli import main

main()
