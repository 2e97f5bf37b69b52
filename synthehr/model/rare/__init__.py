"""How the generator handles a large vocabulary, at a cost for each step that barely grows with it.

Rare codes are put in clusters, and a cluster takes the place of its codes in the generator's tables and in its softmax.
A rare code that is new to a timeline is drawn in two steps, its cluster and then a member, as in a class-based softmax
(Goodman, 2001). One that the timeline has had is drawn by pointing at it (Merity et al., 2017).

clusters   decides which codes are rare, and which of them share a cluster
vectors    gives each code a short vector, which tells it apart from the others of its cluster
head       scores the members of a cluster, and the codes that a timeline has had
"""
