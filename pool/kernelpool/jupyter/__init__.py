"""Sessions as Jupyter kernels: the bridge, its ZMQ sockets, the provisioner and notebooks."""
