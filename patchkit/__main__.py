from patchkit._cli import main

raise SystemExit(main())
