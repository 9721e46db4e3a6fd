<?xml version="1.0" encoding="UTF-8"?>
<!-- The ND4J that judges unfreeze. `make samediff` copies these jars to build/samediff. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>unfreeze</groupId>
  <artifactId>samediff-judge</artifactId>
  <version>1</version>
  <properties>
    <nd4j.version>1.0.0-M2.1</nd4j.version>
    <platform>linux-x86_64</platform>
  </properties>
  <dependencies>
    <dependency>
      <groupId>org.nd4j</groupId>
      <artifactId>nd4j-native</artifactId>
      <version>${nd4j.version}</version>
    </dependency>
    <dependency>
      <groupId>org.nd4j</groupId>
      <artifactId>nd4j-native</artifactId>
      <version>${nd4j.version}</version>
      <classifier>${platform}</classifier>
    </dependency>
    <dependency>
      <groupId>org.bytedeco</groupId>
      <artifactId>openblas</artifactId>
      <version>0.3.19-1.5.7</version>
      <classifier>${platform}</classifier>
    </dependency>
    <dependency>
      <groupId>org.bytedeco</groupId>
      <artifactId>javacpp</artifactId>
      <version>1.5.7</version>
      <classifier>${platform}</classifier>
    </dependency>
  </dependencies>
</project>
