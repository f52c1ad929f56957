apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: { anonymous: { enabled: true }, webhook: { enabled: false } }
authorization: { mode: AlwaysAllow }
featureGates: { KubeletInUserNamespace: true }
clusterDNS: [10.78.0.10]
oomScoreAdj: 0
failSwapOn: false
makeIPTablesUtilChains: false
# The node shares its disk with whatever else runs on the machine.
evictionHard: { memory.available: 1Mi }
imageGCHighThresholdPercent: 100
