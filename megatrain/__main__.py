from megatrain.commands.main import main

raise SystemExit(main())
