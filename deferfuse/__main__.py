from deferfuse.cli import main

raise SystemExit(main())
