import java.io.*;
import java.nio.charset.StandardCharsets;
import java.util.*;
import org.nd4j.autodiff.samediff.*;
import org.nd4j.linalg.api.buffer.DataType;
import org.nd4j.linalg.api.ndarray.INDArray;
import org.nd4j.linalg.api.ops.DynamicCustomOp;
import org.nd4j.linalg.dataset.MultiDataSet;
import org.nd4j.linalg.factory.Nd4j;
import org.nd4j.shade.jackson.databind.*;

/** Has ND4J answer requests, one line of JSON each. tests/support/nd4j_driver.py is the other end. */
public final class Driver {
    static final ObjectMapper JSON = new ObjectMapper();
    private static SameDiff graph;
    private static Map<String, INDArray> feeds;

    public static void main(String[] arguments) throws IOException {
        BufferedReader requests = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        // Not standard output, to which the native library prints.
        try (OutputStream replies = new FileOutputStream(arguments[0])) {
            for (String line; (line = requests.readLine()) != null; ) {
                Object reply;
                try {
                    reply = Map.of("result", answer(JSON.readTree(line)));
                } catch (Throwable error) {
                    reply = Map.of("error", explain(error));
                }
                replies.write(JSON.writeValueAsBytes(reply));
                replies.write('\n');
            }
        }
    }

    private static String explain(Throwable error) {
        while (error.getCause() != null) {
            error = error.getCause();
        }
        return error + " at " + Arrays.stream(error.getStackTrace()).limit(3).toList();
    }

    private static Object answer(JsonNode request) throws Exception {
        switch (request.get("command").asText()) {
            case "load":
                graph = SameDiff.load(new File(request.get("path").asText()), true);
                feeds = Tensors.readAll(request.get("feeds"));
                feeds.keySet().retainAll(graph.inputs());
                return true;
            case "save":
                graph.save(new File(request.get("path").asText()), true);
                return true;
            case "output":
                return Tensors.writeAll(graph.output(feeds, names(request, "names")));
            case "gradients":
                graph.setLossVariables(request.get("loss").asText());
                return Tensors.writeAll(graph.calculateGradients(feeds, names(request, "names")));
            case "fit":
                TrainingConfig config = graph.getTrainingConfig();
                INDArray[] features = fed(config.getDataSetFeatureMapping());
                graph.fit(new MultiDataSet(features, fed(config.getDataSetLabelMapping())));
                return true;
            case "fiveOps":
                feeds = Tensors.readAll(request.get("feeds"));
                graph = fiveOps();
                return true;
            case "build":
                return build(request);
            case "op":
                return callOp(request);
            case "time":
                return time(request);
            default:
                throw new IllegalArgumentException("unknown command " + request.get("command"));
        }
    }

    private static String[] names(JsonNode request, String key) {
        return JSON.convertValue(request.get(key), String[].class);
    }

    private static INDArray[] fed(List<String> names) {
        return names == null ? new INDArray[0] : names.stream().map(feeds::get).toArray(INDArray[]::new);
    }

    /** One call of a namespace. If its first result is a float, "loss" weighs each element of that differently. */
    private static Object build(JsonNode request) throws Exception {
        Namespaces builder = new Namespaces();
        graph = builder.graph;
        feeds = Map.of();
        SDVariable[] results = builder.call(request.get("method").asText(), request.get("arguments"));
        List<String> outputs = Arrays.stream(results).map(SDVariable::name).toList();
        INDArray first = graph.output(feeds, outputs).get(outputs.get(0));
        if (first.dataType().isFPType()) {
            Nd4j.getRandom().setSeed(1);
            INDArray weights = Nd4j.rand(DataType.FLOAT, first.length()).castTo(first.dataType()).reshape(first.shape());
            if (request.get("method").asText().startsWith("loss.")) {
                weights.assign(1); // the gradients of SameDiff's losses ignore any other weight
            }
            results[0].mul(graph.constant(weights)).sum("loss");
        }
        return Map.of("outputs", outputs, "parameters", builder.parameters);
    }

    /** The objective of benchmarks/training.py in SameDiff's own ops. Its `where` has no gradient, so this masks. */
    private static SameDiff fiveOps() {
        SameDiff sd = SameDiff.create();
        SDVariable a = sd.var("a", feeds.remove("a")), b = sd.var("b", feeds.remove("b"));
        SDVariable wrapped = sd.math.mod(sd.math.cross(a, b), b.mul(b).add(2));
        SDVariable mask = sd.gte(wrapped, sd.constant(1f)).castTo(DataType.FLOAT);
        sd.math.square(sd.nn.cReLU(wrapped.sub(1.5).mul(mask).add(sd.zerosLike(wrapped)))).sum("loss");
        sd.setLossVariables("loss");
        return sd;
    }

    private static Object callOp(JsonNode request) {
        DynamicCustomOp op = new DynamicCustomOp(request.get("name").asText(), new INDArray[0], new INDArray[0]);
        request.get("inputs").forEach(item -> op.addInputArgument(Tensors.read(item)));
        request.path("i_args").forEach(item -> op.addIArgument(item.asLong()));
        request.path("t_args").forEach(item -> op.addTArgument(item.asDouble()));
        request.path("b_args").forEach(item -> op.addBArgument(item.asBoolean()));
        request.path("d_args").forEach(item -> op.addDArgument(DataType.valueOf(item.asText())));
        return Arrays.stream(Nd4j.exec(op)).map(Tensors::write).toList();
    }

    /** The CPU seconds that this thread takes for each call, without the cost of JSON. */
    private static Object time(JsonNode request) throws Exception {
        var clock = java.lang.management.ManagementFactory.getThreadMXBean();
        JsonNode work = request.get("work");
        List<Double> seconds = new ArrayList<>();
        for (int call = 0; call < request.get("calls").asInt(); call++) {
            long start = clock.getCurrentThreadCpuTime();
            switch (work.get("command").asText()) {
                case "output" -> graph.output(feeds, names(work, "names"));
                case "gradients" -> graph.calculateGradients(feeds, names(work, "names"));
                default -> answer(work);
            }
            seconds.add((clock.getCurrentThreadCpuTime() - start) / 1e9);
        }
        return seconds;
    }
}
