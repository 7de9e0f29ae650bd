from rlvr_lab.evaluation.origin import count_overlap as count_overlap
