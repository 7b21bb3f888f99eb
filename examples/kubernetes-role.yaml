# All that Seatrial needs in its namespace. Bind it to each operator:
#   kubectl apply --namespace llm -f kubernetes-role.yaml
#   kubectl create rolebinding seatrial --namespace llm --role seatrial --user NAME
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: seatrial
rules:
  - apiGroups: ["", apps, batch, networking.k8s.io]
    resources: [configmaps, secrets, services, deployments, jobs, networkpolicies]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, create, patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [pods/log, pods/exec, pods/portforward]
    verbs: [get, create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update]
