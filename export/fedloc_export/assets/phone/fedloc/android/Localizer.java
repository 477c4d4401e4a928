package fedloc.android;

import android.content.res.AssetManager;
import java.io.ByteArrayOutputStream;
import java.io.Closeable;
import java.io.IOException;
import java.io.InputStream;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.Objects;
import org.json.JSONArray;
import org.json.JSONException;
import org.json.JSONObject;
import org.tensorflow.lite.Interpreter;

/** Offline fixes from a model. Threads may share one. */
public final class Localizer implements Closeable {
  private final Interpreter interpreter;
  private final JSONObject labels;
  private final Map<String, Integer> columns = new HashMap<>();

  /** From phone.tflite and labels.json among the app's assets. */
  public static Localizer fromAssets(AssetManager assets) throws IOException {
    return new Localizer(readAll(assets.open("phone.tflite")), new String(readAll(assets.open("labels.json")), StandardCharsets.UTF_8));
  }

  public Localizer(byte[] model, String labelsJson) throws IOException {
    try {
      labels = new JSONObject(labelsJson);
      if (labels.getInt("format") != 1) throw new IOException("This model needs a newer fedloc library.");
      JSONArray aps = labels.getJSONArray("aps");
      for (int n = 0; n < aps.length(); n++) columns.put(aps.getString(n).toLowerCase(Locale.ROOT), n);
      // LiteRT takes only a direct buffer in native order.
      interpreter = new Interpreter(ByteBuffer.allocateDirect(model.length).order(ByteOrder.nativeOrder()).put(model));
    } catch (JSONException | IllegalArgumentException error) {
      throw new IOException("This is not a fedloc model for a phone.", error);
    }
  }

  /** The fix for one scan, given as dBm by BSSID. */
  public Fix locate(Map<String, Integer> scan) {
    return guess(scan).shown();
  }

  /** The same, but with the likeliest place even if it is unknown. */
  synchronized Fix guess(Map<String, Integer> scan) {
    float[][] dbm = new float[1][columns.size()], otherDbm = new float[1][labels.optInt("other_slots")];
    List<Integer> others = new ArrayList<>();
    for (Map.Entry<String, Integer> reading : scan.entrySet()) {
      Integer column = columns.get(reading.getKey().toLowerCase(Locale.ROOT));
      if (column != null) dbm[0][column] = reading.getValue();
      else if (reading.getValue() < 0) others.add(reading.getValue());
    }
    Collections.sort(others, Collections.reverseOrder());
    for (int n = 0; n < Math.min(others.size(), otherDbm[0].length); n++) otherDbm[0][n] = others.get(n);

    Map<String, Object> inputs = new HashMap<>(), outputs = new HashMap<>();
    inputs.put("dbm", dbm);
    inputs.put("other_dbm", otherDbm);
    for (String name : new String[] {"status", "building", "floor", "room", "has_position"}) outputs.put(name, new int[1][1]);
    int[][] origin = new int[1][2];
    float[][] offset = new float[1][2], radius = new float[1][1];
    outputs.put("origin_m", origin);
    outputs.put("offset_m", offset);
    outputs.put("radius_m", radius);
    interpreter.runSignature(inputs, outputs, labels.optString("signature"));

    int status = index(outputs, "status"), building = index(outputs, "building"), floor = index(outputs, "floor");
    JSONArray floorNames = labels.optJSONArray("floor_names");
    double missing = index(outputs, "has_position") == 0 ? Double.NaN : 0;
    return new Fix(
        status == 0 ? null : text(labels.optJSONArray("statuses"), status),
        text(labels.optJSONArray("buildings"), building),
        text(labels.optJSONArray("floors"), floor),
        text(floorNames == null ? null : floorNames.optJSONArray(Math.max(building, 0)), floor),
        text(labels.optJSONArray("rooms"), index(outputs, "room")),
        missing + origin[0][0] + offset[0][0],
        missing + origin[0][1] + offset[0][1],
        missing + radius[0][0],
        labels.optLong("model_version"));
  }

  /** The name of the smallest room outline on that floor that contains the point, or null. */
  String findRoom(String building, String floor, double x, double y) {
    JSONArray outlines = labels.optJSONArray("outlines");
    for (int index = 0; outlines != null && index < outlines.length(); index++) {
      JSONObject outline = outlines.optJSONObject(index);
      if (Objects.equals(building, text(labels.optJSONArray("buildings"), outline.optInt("building")))
          && Objects.equals(floor, text(labels.optJSONArray("floors"), outline.optInt("floor")))
          && containsPoint(outline.optJSONArray("polygon"), x, y)) return outline.optString("name");
    }
    return null;
  }

  private static boolean containsPoint(JSONArray polygon, double x, double y) {
    int windingNumber = 0;
    for (int index = 0; index < polygon.length(); index++) {
      JSONArray start = polygon.optJSONArray(index), end = polygon.optJSONArray((index + 1) % polygon.length());
      double x0 = start.optDouble(0), y0 = start.optDouble(1), x1 = end.optDouble(0), y1 = end.optDouble(1);
      if ((y0 > y) != (y1 > y) && x < x0 + (y - y0) * (x1 - x0) / (y1 - y0)) windingNumber += y1 > y ? 1 : -1;
    }
    return windingNumber != 0;
  }

  @Override
  public synchronized void close() {
    interpreter.close();
  }

  private static int index(Map<String, Object> outputs, String name) {
    return ((int[][]) outputs.get(name))[0][0];
  }

  private static String text(JSONArray names, int index) {
    return names == null || index < 0 || names.isNull(index) ? null : names.opt(index).toString();
  }

  static byte[] readAll(InputStream stream) throws IOException {
    try (InputStream input = stream) {
      ByteArrayOutputStream content = new ByteArrayOutputStream();
      byte[] buffer = new byte[65536];
      for (int size; (size = input.read(buffer)) > 0; ) content.write(buffer, 0, size);
      return content.toByteArray();
    }
  }
}
