# The installer's image. Its context holds runsnap, runsnap-node, runsc, gvisor-bin/ and containerd-shim-runsc-v1.
FROM busybox
COPY . /runsnap
