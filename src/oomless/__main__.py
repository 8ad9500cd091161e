from oomless.commands import main

main()
