"""The padded rows of sparse tensors: which nodes keep them apart, what the others become, and their capacities."""
