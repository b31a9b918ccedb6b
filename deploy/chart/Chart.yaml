apiVersion: v2
name: offramp
description: Takes Machines and clusters out of service for Cluster API
type: application
version: 0.3.0
appVersion: 0.3.0
