# Installs runsnap on every node. docs/pods.md says how to build the image.
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata: { name: runsnap }
handler: runsnap
---
apiVersion: apps/v1
kind: DaemonSet
metadata: { name: runsnap, namespace: kube-system }
spec:
  selector: { matchLabels: { app: runsnap } }
  template:
    metadata: { labels: { app: runsnap } }
    spec:
      hostPID: true
      nodeSelector: { kubernetes.io/os: linux, kubernetes.io/arch: amd64 }
      tolerations: [{ operator: Exists }]
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 1
      initContainers:
        - name: install
          image: runsnap:latest
          imagePullPolicy: IfNotPresent
          securityContext: { privileged: true }
          env: [{ name: VERB, value: install }]
          command:
            - sh
            - -ec
            - |
              cp -rT /runsnap /proc/1/root/var/lib/runsnap-installer
              trap 'rm -r /proc/1/root/var/lib/runsnap-installer' EXIT
              nsenter -t 1 -m /var/lib/runsnap-installer/runsnap-node "$VERB"
      containers:
        - name: idle
          image: runsnap:latest
          imagePullPolicy: IfNotPresent
          command: [sleep, "2147483647"]
