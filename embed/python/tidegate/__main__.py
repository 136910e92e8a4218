"""`python -m tidegate` is the `tidegate` command."""

from tidegate._command import main

if __name__ == "__main__":
    main()
