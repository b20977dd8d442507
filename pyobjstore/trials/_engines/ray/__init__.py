"""The engine for a Ray cluster.

    driver's node                          any node
    engine.py  -- commands, by Ray -->     seat.py, an actor  <-- channel -->  worker, as on one machine
               <-- events ------------
    store      <-- objects, by Flight -->  store

cluster.py joins or starts the cluster, and watches its nodes. checkpoints.py keeps large ones on nodes.
"""
