import java.nio.ByteBuffer;
import java.util.*;
import org.nd4j.linalg.api.buffer.DataType;
import org.nd4j.linalg.api.ndarray.INDArray;
import org.nd4j.linalg.factory.Nd4j;
import org.nd4j.shade.jackson.databind.JsonNode;

/** Arrays as JSON: a dtype, a shape, and the bytes in C order or else the strings. */
final class Tensors {
    static INDArray read(JsonNode item) {
        DataType dtype = DataType.valueOf(item.get("dtype").asText());
        long[] shape = Driver.JSON.convertValue(item.get("shape"), long[].class);
        if (dtype == DataType.UTF8) {
            String[] texts = Driver.JSON.convertValue(item.get("data"), String[].class);
            return shape.length == 0 ? Nd4j.scalar(texts[0]) : Nd4j.create(Arrays.asList(texts), shape);
        }
        INDArray array = Nd4j.create(dtype, shape);
        byte[] content = Base64.getDecoder().decode(item.get("data").asText());
        if (content.length > 0) {
            bytesOf(array).put(content);
        }
        return array;
    }

    static Map<String, INDArray> readAll(JsonNode items) {
        Map<String, INDArray> arrays = new LinkedHashMap<>();
        items.fields().forEachRemaining(entry -> arrays.put(entry.getKey(), read(entry.getValue())));
        return arrays;
    }

    static Map<String, Object> write(INDArray array) {
        Object data;
        if (array.dataType() == DataType.UTF8) {
            List<String> texts = new ArrayList<>();
            for (long place = 0; place < array.length(); place++) {
                texts.add(array.getString(place));
            }
            data = texts;
        } else {
            byte[] content = new byte[array.isEmpty() ? 0 : (int) array.length() * array.dataType().width()];
            if (content.length > 0) {
                bytesOf(array.dup('c')).get(content);
            }
            data = content;
        }
        // ND4J has empty arrays of rank 0.
        long[] shape = array.isEmpty() && array.rank() == 0 ? new long[] {0} : array.shape();
        return Map.of("dtype", array.dataType().name(), "shape", shape, "data", data);
    }

    static Map<String, Object> writeAll(Map<String, INDArray> arrays) {
        Map<String, Object> items = new LinkedHashMap<>();
        arrays.forEach((name, array) -> items.put(name, write(array)));
        return items;
    }

    private static ByteBuffer bytesOf(INDArray array) {
        long size = array.length() * array.dataType().width();
        return new org.bytedeco.javacpp.BytePointer(array.data().addressPointer()).capacity(size).limit(size).asByteBuffer();
    }
}
