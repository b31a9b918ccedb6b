---
# Generated from the Rust type by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clusterteardowns.offramp.dev
spec:
  group: offramp.dev
  names:
    categories:
    - offramp
    kind: ClusterTeardown
    plural: clusterteardowns
    singular: clusterteardown
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.namespace
      name: Cluster-Namespace
      type: string
    - jsonPath: .spec.cluster
      name: Cluster
      type: string
    - jsonPath: .status.scope.vpcID
      name: VPC
      type: string
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.blockers[0].reason
      name: Blocker
      type: string
    - jsonPath: .status.billedCount
      name: Billed
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: What a Cluster has in AWS, and how its removal goes.
        properties:
          spec:
            description: Which Cluster this is about. The record's name is that Cluster's UID.
            properties:
              cluster:
                type: string
              clusterUID:
                type: string
              namespace:
                type: string
            required:
            - cluster
            - clusterUID
            - namespace
            type: object
          status:
            nullable: true
            properties:
              billedCount:
                description: >-
                  How many of the last listing's owned and kept resources cost money, once the
                  Cluster is deleting.
                format: uint32
                minimum: 0.0
                nullable: true
                type: integer
              blockerCount:
                default: 0
                format: uint32
                minimum: 0.0
                type: integer
              blockers:
                description: At most 20, of blockerCount.
                items:
                  description: One thing that holds a removal up.
                  properties:
                    causes:
                      items:
                        properties:
                          kind:
                            type: string
                          name:
                            type: string
                          namespace:
                            type: string
                        required:
                        - kind
                        - name
                        type: object
                      type: array
                    deleteTime:
                      description: When a hard deadline deletes the pod.
                      format: date-time
                      nullable: true
                      type: string
                    message:
                      type: string
                    object:
                      properties:
                        kind:
                          type: string
                        name:
                          type: string
                        namespace:
                          type: string
                      required:
                      - kind
                      - name
                      type: object
                    owner:
                      nullable: true
                      properties:
                        kind:
                          type: string
                        name:
                          type: string
                        namespace:
                          type: string
                      required:
                      - kind
                      - name
                      type: object
                    reason:
                      description: A typed reason, such as BudgetSpent.
                      type: string
                    remedy:
                      type: string
                    since:
                      description: MicroTime is version of Time with microsecond level precision.
                      format: date-time
                      nullable: true
                      type: string
                    waitingCanHelp:
                      type: boolean
                  required:
                  - message
                  - object
                  - reason
                  - remedy
                  - waitingCanHelp
                  type: object
                type: array
              cleanups:
                description: How to remove those, in order. At most 20.
                items:
                  type: string
                type: array
              completionTime:
                description: MicroTime is version of Time with microsecond level precision.
                format: date-time
                nullable: true
                type: string
              conditions:
                description: IdentityWorks, VolumesRead, Blocked and Finished.
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              deleted:
                description: What offramp deleted. At most 250.
                items:
                  properties:
                    kind:
                      type: string
                    name:
                      type: string
                    namespace:
                      type: string
                  required:
                  - kind
                  - name
                  type: object
                type: array
              identity:
                nullable: true
                properties:
                  kind:
                    type: string
                  name:
                    type: string
                  namespace:
                    type: string
                required:
                - kind
                - name
                type: object
              leftovers:
                description: |-
                  The owned and kept resources of the last listing, once the Cluster is deleting. At most 250, and those that cost
                  money first.
                items:
                  properties:
                    class:
                      description: Owned or Kept.
                      type: string
                    evidence:
                      type: string
                    id:
                      type: string
                    kind:
                      type: string
                  required:
                  - class
                  - evidence
                  - id
                  - kind
                  type: object
                type: array
              links:
                description: Elastic IPs and internet gateways that were seen in the VPC.
                items:
                  properties:
                    resourceID:
                      type: string
                    vpcID:
                      type: string
                  required:
                  - resourceID
                  - vpcID
                  type: object
                type: array
              message:
                description: "Once it has ended: what still costs money, and the first commands that would remove it."
                type: string
              phase:
                default: Recording
                description: How far a teardown is.
                enum:
                - Recording
                - WaitingForProvider
                - Sweeping
                - Clean
                - GaveUp
                - Unchecked
                - Released
                type: string
              providerAnnotations:
                additionalProperties:
                  type: string
                description: The provider's annotations that limit a teardown, which must outlive its object.
                type: object
              providerGoneTime:
                description: When the provider's object was first seen to be gone.
                format: date-time
                nullable: true
                type: string
              scope:
                description: Set once the VPC has been seen in that account.
                nullable: true
                properties:
                  accountID:
                    type: string
                  clusterName:
                    type: string
                  kubernetesName:
                    type: string
                  region:
                    type: string
                  vpcID:
                    type: string
                required:
                - accountID
                - clusterName
                - kubernetesName
                - region
                - vpcID
                type: object
              tenants:
                description: >-
                  Foreign things in the cluster's VPC. The provider will take their routes away.
                  At most 250.
                items:
                  properties:
                    kind:
                      type: string
                    name:
                      type: string
                    namespace:
                      type: string
                  required:
                  - kind
                  - name
                  type: object
                type: array
              traceparent:
                description: The W3C trace context of the deletion.
                type: string
              volumes:
                description: The last reading of the PersistentVolumes since the Cluster's deletion began.
                nullable: true
                properties:
                  count:
                    description: How many the cluster had. Those that are not noted are kept.
                    format: uint32
                    minimum: 0.0
                    type: integer
                  delete:
                    additionalProperties:
                      type: string
                    type: object
                  retain:
                    additionalProperties:
                      type: string
                    type: object
                required:
                - count
                type: object
            type: object
        required:
        - spec
        title: ClusterTeardown
        type: object
    served: true
    storage: true
    subresources:
      status: {}
