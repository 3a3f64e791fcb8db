# The parts of the CRDs that markers cannot express, by the name of the property.
#
# A marker cannot reach into a type that Kubernetes defines, or into the values of a map[string]string. The schemas that
# controller-gen derives for those would accept and refuse other objects than the released CRDs do.
conditions:
  items:
    type: object
    required: [type, status, reason, lastTransitionTime]
    properties:
      type: {type: string}
      status: {type: string, enum: ["True", "False", Unknown]}
      reason: {type: string}
      message: {type: string}
      observedGeneration: {type: integer, format: int64}
      lastTransitionTime: {type: string, format: date-time}
imagePullSecrets:
  items:
    type: object
    required: [name]
    properties:
      name: {type: string, maxLength: 253, pattern: '^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$'}
nodeSelector:
  additionalProperties: {type: string, maxLength: 63}
tolerations:
  items:
    type: object
    properties:
      key: {type: string}
      operator: {type: string, enum: [Exists, Equal]}
      value: {type: string}
      effect: {type: string, enum: [NoSchedule, PreferNoSchedule, NoExecute]}
      tolerationSeconds: {type: integer, format: int64}
clusterSelector:
  properties:
    matchLabels: {type: object, maxProperties: 32, additionalProperties: {type: string, maxLength: 63}}
    matchExpressions:
      type: array
      maxItems: 32
      items:
        type: object
        required: [key, operator]
        properties:
          key: {type: string, maxLength: 317}
          operator: {type: string, enum: [In, NotIn, Exists, DoesNotExist]}
          values: {type: array, maxItems: 1000, items: {type: string, maxLength: 63}}
