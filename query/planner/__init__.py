"""Chooses by cost where each part of a statement runs, and which rows move.

Planning does no I/O. `choose.choose` takes a `PlannerInput` and returns a `Plan` of one of two
kinds. A fetching plan (`semijoin`, `bloom`, `ship`) brings rows to the coordinator, which runs the
user's own statement on them. A plan that joins on the nodes (`local`, `broadcast`, `repartition`)
brings only joined rows or partial aggregates.

    choose               Picks between the two kinds of plan. Start here.
    inputs               Holds what a plan is chosen from.
    plan, costs          Define a plan's steps, and the prices by which plans are compared.
    statistics           Measures tables and columns.
    replica_choice       Picks the site of each shard, which is the node that reads it.
    semijoin_plan        Builds a fetching plan, priced by `semijoin_estimate`.
    recursion_plan       Adds to it the tables that a recursion fetches in rounds.
    split_select         Splits a SELECT into the nodes' part and the coordinator's final stage.
    join_plan            Builds a plan that joins on the nodes. It says how to add a strategy.
    streams              Tracks where that plan's rows are, and writes their SQL.
    broadcast_semijoins  Finds semijoins that shrink a table before it is broadcast.
    join_order           Orders the nested loops on each node.
    chunks, bloom        Encode a step's output for the network.
    explain              Describes a plan to the user.

Of the parts of `query/`, it may import `parse`, `schema`, `scratch` and `analysis`.
"""
