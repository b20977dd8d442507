from pyobjstore import ops

# Prints the answer of the source in argv[1], with the cache in argv[2].
ASK = """
import sys
from pyobjstore import ops
print(ops.load([sys.argv[1]], "int answer(void);", cache_dir=sys.argv[2]).answer(), flush=True)
"""


def answer(*sources, **options):
    return ops.load(sources, "int answer(void);", **options).answer()
