import java.lang.reflect.*;
import java.util.*;
import org.nd4j.autodiff.samediff.*;
import org.nd4j.linalg.api.ndarray.INDArray;
import org.nd4j.shade.jackson.databind.JsonNode;

/** Builds a graph by calling methods of SameDiff's namespaces, such as `math.abs`, with arguments from JSON. */
final class Namespaces {
    final SameDiff graph = SameDiff.create();
    final List<String> parameters = new ArrayList<>();

    /** Calls the first overload that the arguments fit. */
    SDVariable[] call(String path, JsonNode arguments) throws Exception {
        String[] parts = path.split("\\.");
        Object namespace = parts[0].equals("sd") ? graph : SameDiff.class.getField(parts[0]).get(graph);
        Object result = invoke(namespace, parts[1], arguments);
        return result instanceof SDVariable ? new SDVariable[] {(SDVariable) result} : (SDVariable[]) result;
    }

    private Object invoke(Object owner, String name, JsonNode arguments) throws Exception {
        Method[] methods = owner.getClass().getMethods();
        Arrays.sort(methods, Comparator.comparing(Method::toString));
        for (Method method : methods) {
            Class<?>[] types = method.getParameterTypes();
            boolean fits = method.getName().equals(name) && types.length == arguments.size();
            for (int place = 0; fits && place < types.length; place++) {
                fits = fits(types[place], arguments.get(place));
            }
            if (fits) {
                Object[] values = new Object[types.length];
                for (int place = 0; place < types.length; place++) {
                    values[place] = convert(types[place], arguments.get(place));
                }
                return method.invoke(owner, values);
            }
        }
        throw new NoSuchMethodException(name);
    }

    private static boolean fits(Class<?> type, JsonNode item) {
        if (item.isNull()) return type == SDVariable.class;
        if (item.isArray()) return type.isArray() && (item.size() == 0 || fits(type.getComponentType(), item.get(0)));
        if (item.isObject()) return item.has("dtype") == (type == SDVariable.class) && !type.isPrimitive() && !type.isArray();
        if (item.isBoolean()) return type == boolean.class;
        if (item.isTextual()) return type.isEnum() || type == String.class;
        return item.isIntegralNumber() ? type == int.class || type == long.class : type == double.class;
    }

    /** Float arrays become variables, other arrays constants, and objects go through their class's builder. */
    private Object convert(Class<?> type, JsonNode item) throws Exception {
        if (item.isNull()) return null;
        if (type == SDVariable.class) {
            INDArray array = Tensors.read(item);
            if (!array.dataType().isFPType()) return graph.constant(array);
            parameters.add("x" + parameters.size());
            return graph.var(parameters.get(parameters.size() - 1), array);
        }
        if (type == SDVariable[].class) {
            SDVariable[] variables = new SDVariable[item.size()];
            for (int place = 0; place < variables.length; place++) {
                variables[place] = (SDVariable) convert(SDVariable.class, item.get(place));
            }
            return variables;
        }
        if (!item.isObject()) return Driver.JSON.convertValue(item, type);
        Object builder = type.getMethod("builder").invoke(null);
        for (Iterator<String> names = item.fieldNames(); names.hasNext(); ) {
            String name = names.next();
            invoke(builder, name, Driver.JSON.createArrayNode().add(item.get(name)));
        }
        return builder.getClass().getMethod("build").invoke(builder);
    }
}
