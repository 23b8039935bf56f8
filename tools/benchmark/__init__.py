"""vipline beside kube-proxy, HAProxy and ipvsadm, and against itself."""
