import sys

from anyorder.demo._command import main

if __name__ == "__main__":
    main(sys.argv[1:])
