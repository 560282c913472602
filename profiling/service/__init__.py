"""Reading a pipeline through the tf.data service, and running that service on this machine.

`parts` cuts an epoch into one part for each worker, and `division` decides which stages stay with the reader. `served`
sends the parts out and checks that all arrive, while `health` watches the servers. `cluster` starts local ones, which
run `servers`. `probe` profiles the result.
"""
