"""The model of a task whose states do not recur: a simulator that is learnt from the logs."""
