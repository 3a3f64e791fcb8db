# Google Kubernetes Engine (Standard) with Spot VMs. See docs/cloud.md.
upstream:
  credentialProvider:
    preset: gke
peer:
  durableNodes: cloud.google.com/gke-spot!=true,cloud.google.com/gke-preemptible!=true
  # A Spot VM gives next to no notice, so replicas are made again quickly.
  backgroundRate: 200MiB
startupTaint:
  enabled: true
