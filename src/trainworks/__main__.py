from trainworks.cli.main import main

raise SystemExit(main())
