"""Studies: many trials of one app, each an ordinary run folder.

A study's whole state is in its folder. Every host reads there what is left to do, and claims a task before starting it.

    point   one value for each swept setting, apart from the seed and the fold
    repeat  one seed and one fold
    trial   one run: a point with one repeat
    rung    a fraction of a trial's steps, at which trials are compared
    task    training one trial up to one rung
    cost    a score with its sign chosen so that lower is better
    member  a point of a population that evolves
"""
