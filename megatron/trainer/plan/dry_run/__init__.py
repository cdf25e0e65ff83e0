"""`plan --trace`: the real engine steps on the meta device, as one rank of a GPU cluster, and its work is counted."""
