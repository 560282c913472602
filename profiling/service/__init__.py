"""Reading a source through the tf.data service, and running that service on this machine."""
