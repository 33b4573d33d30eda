"""Tests the guarantees under faults, in a simulator and on real processes. It may import `server`,
what is below that, and the client.

Each of its parts imports only those listed before it.

    patching    Changes the product's code for one run.
    plants      Lists the bugs that can be planted.
    check       Judges a history for strict serializability. It shares no code with the database.
    workloads   Defines what the clients do, and what must hold of their answers.
    faults      Defines the faults, and runs workloads under them round after round.
    sim         Stands in for time, disks, the network and threads.
    simulation  Runs the shipped nodes on those stand-ins.
    inspection  Looks inside simulated nodes.
    seeded      Runs chaos in the simulator, where a seed decides everything.
    real        Runs chaos on real processes behind proxies, and writes its report.
"""
